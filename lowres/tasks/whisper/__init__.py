"""The task that fine-tunes Whisper: its labels, its windows of timed segments, and its evaluation."""
