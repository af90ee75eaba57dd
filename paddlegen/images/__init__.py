"""From image files to the pixels that a vision tower reads. Nothing here needs Paddle."""
