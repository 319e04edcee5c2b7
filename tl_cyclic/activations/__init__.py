"""Record activations in memory, on disk, or as a step of a scikit-learn pipeline."""

from .activation_cache import from_cache
from .container import Activations, allocate_nan_tensor
from .disk_recording import open_recording
from .encoder import ResidualEncoder
from .loss import compute_loss
from .recording import Recording, get_cached_activations, record, stream_activations
from .vectors import embeddings, logits, unembeddings
