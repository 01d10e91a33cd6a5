"""What a call means: the Spec, its masks as expressions, and the checked Problem. Nothing here imports a framework."""
