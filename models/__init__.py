"""The networks. GeneratorConfig lists the built-in vocoders; a plug-in adds its own (docs/plugins.md)."""

from tenuto.models.apnet import APNetConfig
from tenuto.models.bigvgan import BigVGANConfig
from tenuto.models.hifigan import HiFiGANConfig
from tenuto.models.rndvoc import RNDVoCConfig
from tenuto.models.source_filter import SourceFilterConfig
from tenuto.models.vits.model import VITSConfig
from tenuto.models.vocos import VocosConfig

GeneratorConfig = HiFiGANConfig | BigVGANConfig | VocosConfig | APNetConfig | RNDVoCConfig | SourceFilterConfig
ModelConfig = GeneratorConfig | VITSConfig
