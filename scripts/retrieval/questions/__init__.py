"""Reads question sets: questions with their answers, passages and judgements."""
