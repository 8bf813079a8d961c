"""`samples`: one prompt, asked several times, and the answer that most of them give."""
