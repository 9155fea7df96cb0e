"""The tuned CPU backend. Each thread takes whole images, so its work stays in its own cache."""

from .gaussian import gaussian_highpass
from .highpass import highpass
from .inputs import network_inputs
from .spectrum import scale_spectrum

__all__ = ["gaussian_highpass", "highpass", "network_inputs", "scale_spectrum"]
