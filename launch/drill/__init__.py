"""`pitstop drill`: a calm run, a run with faults, and what the two show."""
