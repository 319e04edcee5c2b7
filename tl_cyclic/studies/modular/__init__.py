"""Analyze the circuit of a toy model trained on modular arithmetic, and its formation."""

lazy from .checkpoint_steps import sort_checkpoints
lazy from .prompt_format import infer_addition_task
lazy from .result import ModularStudy
lazy from .study import modular_study
lazy from .training import STEPS, TrainedToy, train_toy
