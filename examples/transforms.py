"""The filters as torchvision transforms. Usage: python transforms.py IMAGE OUT.png"""

import sys

from PIL import Image
from torchvision.transforms import v2
from torchvision.utils import make_grid

from fdgcli import GaussianHighPass, HighPass, TwoStepHighPass

image = v2.Compose([v2.ToImage(), v2.Resize((224, 224))])(Image.open(sys.argv[1]).convert("RGB"))
views = [view(image) for view in (HighPass(levels=5), TwoStepHighPass(), GaussianHighPass(63))]
v2.functional.to_pil_image(make_grid([image, *views])).save(sys.argv[2])
print(f"Wrote {sys.argv[2]}.")
