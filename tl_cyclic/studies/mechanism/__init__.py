"""Find an answer's causal subspace, and the heads and neurons that write to it."""

lazy from .neurons import NeuronSet, find_neurons
lazy from .result import MechanismStudy
lazy from .study import mechanism_study
