"""Programs that fill an empty folder with a model: `python -m MODULE TARGET SOURCE [ARGUMENT...]`.

They run apart from the workers, so that their libraries and memory stay out of the timed processes.
"""
