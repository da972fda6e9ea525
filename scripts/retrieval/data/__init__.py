"""The files that a retriever reads: corpora, questions with their passages, and judgements."""
