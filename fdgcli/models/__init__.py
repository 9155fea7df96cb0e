"""The networks. Importing this package registers fdg's own backbones with timm."""

from . import gfnet, plain_cnns  # noqa: F401
