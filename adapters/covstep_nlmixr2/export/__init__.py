"""What is handed back: the summary, the model file, its data and a real fit."""
