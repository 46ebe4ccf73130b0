"""The networks. A generator joins tenuto by adding its config to this union."""

from tenuto.models.hifigan import HiFiGANConfig
from tenuto.models.vocos import VocosConfig

GeneratorConfig = HiFiGANConfig | VocosConfig
