# Muon for the blocks' matrices, and AdamW for the rest.
_target_: trainer.optim.muon.Muon
