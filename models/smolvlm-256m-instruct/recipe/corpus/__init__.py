"""The parts of the corpus recipe; build_corpus.py puts them together."""
