"""Prompts for the real models."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each inner list is one batch. A recorder takes the first that makes a sound test.
OPENINGS = [
    [
        "The capital of France is",
        "Once upon a time, in a village at the foot of a tall mountain, there lived",
        "def fibonacci(n):",
    ],
    ["Water boils when", "The three most useful things to pack for a long walk in winter are", "import os\n"],
]
SHORT_OPENINGS = [
    ["The capital of France is", "My dog likes to run, and my cat likes to"],
    ["One, two, three. One, two,", "The sun is"],
    ["She opened the door and said:", "Apples are red. Bananas are yellow. Grapes"],
    ["To be or not to be,", "Yes. No. Yes. No. Maybe"],
    ["It was the best of times, it was", "Thank you"],
    ["Q: What is 2 + 2?\nA:", "The list: red, green,"],
]

TRANSLATIONS = [
    [
        "translate English to German: The house is wonderful, and the garden behind it is full of old trees.",
        "translate English to French: Where is the nearest station?",
    ]
]
INSTRUCTIONS = [
    [
        "Translate to German: My brother reads a book in the kitchen every morning.",
        "Write a sentence about a dog that finds a ball in the park on a rainy day in the autumn.",
    ]
]
ARTICLES = [
    [
        "The town of Eldermoor reopened its stone bridge on Saturday, two years after a flood carried away its middle "
        "arch. Engineers lifted more than four hundred of the original blocks out of the river, numbered them and set "
        "them back in place around a new steel core. The work cost 3.2 million pounds, a third of which was raised by "
        "residents. While the bridge was closed, children on the east bank faced a bus ride of fifty minutes to a "
        "school that they could see from their windows, and several shops on the high street lost half of their "
        "trade. The mayor, Alice Thornton, said that the town felt whole again. Lorries will remain banned from the "
        "crossing, and sensors in the piers will warn the council when the water rises. A second project, to raise "
        "the river wall beside the market square, is due to begin next spring."
    ]
]
