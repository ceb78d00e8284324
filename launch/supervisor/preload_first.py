"""The fork server's first import. Collections would take a third of the time of the others."""

import gc

gc.disable()
