"""`onward eval`: OpenCompass supplies prompts and scores, and an Onward job supplies the answers.

Each benchmark is run twice in `worker`: once against a model that records its requests, and once
against one that replays the job's answers. command.py is the order of events.
"""
