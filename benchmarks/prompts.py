"""Model-written prompts for `generating_program.py`. The warm run sees only the first of each list."""

# Each has a few mistakes.
TEXTS = [
    "The town library will be closed on Monday becuase the heating is being repaired. Books that are due on that day "
    "can be returned on Tuesday without a fine. The reading group have moved its meeting to the school hall.",
    "Our train leaved the station ten minutes late, and it stopped twice in the fields outside the city. When we "
    "arrived at the coast, the last ferry had already gone, so we spent the night in a small hotel near the harbour. "
    "In the morning the sea was calm, and the crossing took less then an hour. The island was small.",
    "To make the soup, cut two onions and three carrots into small peaces and fry them slowly in butter. Add a litre "
    "of water, a handful of red lentils and a little salt. Let it cook for twenty minutes, until the lentils is soft. "
    "Serve it with fresh bread and a spoon of yoghurt. The soup keeps for three days in the fridge.",
    "The company reported that its sales growed by eight percent in the last quarter, mostly because of new customers "
    "in the north of the country. Costs also rose, since the price of steel and transport went up. The board has "
    "decided to build a second warehouse next year, and to hire forty more worker before the summer.",
    "Bees visit thousands of flowers every day to collect nectar and pollen. While they does this, they carry pollen "
    "from one plant to the next, which lets the plants make seeds and fruit. Many farmers rent hives in the spring for "
    "this reason. In recent years the number of wild bees have fallen, because there are fewer meadows and hedges.",
    "Before you install the update, save your work and connect the laptop to a power supply. The installation take "
    "about fifteen minutes, and the computer will restart twice. Do not close the lid while the progress bar is shown. "
    "If the screen stays black for more then five minutes, hold the power button and call the help desk.",
]
QUESTIONS = [
    "What is a rainbow?",
    "Tell me a short story about a fox who wants to fly.",
    "Why do people enjoy music?",
    "Explain how a bicycle stays upright.",
    "What should I cook for friends on a cold evening?",
    "Describe a city on the moon in a hundred years.",
]
OPENINGS = [
    "The history of the bicycle begins",
    "When the storm had passed, the fishermen",
    "Scientists at the university said on Friday that",
    "My grandmother always told me that",
    "The best way to learn a new language is",
    "In the final minutes of the match,",
]
