"""Shuffles, tokenises and packs records as training goes."""
