"""The networks. A generator joins tenuto by adding its config to the first union."""

from tenuto.models.apnet import APNetConfig
from tenuto.models.bigvgan import BigVGANConfig
from tenuto.models.hifigan import HiFiGANConfig
from tenuto.models.vits.model import VITSConfig
from tenuto.models.vocos import VocosConfig

GeneratorConfig = HiFiGANConfig | BigVGANConfig | VocosConfig | APNetConfig
ModelConfig = GeneratorConfig | VITSConfig
