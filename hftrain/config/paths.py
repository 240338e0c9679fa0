"""Where the bundled configs are: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

PACKAGE_DIR = Path(__file__).resolve().parent.parent
_ROOT = PACKAGE_DIR if (PACKAGE_DIR / "cfgs").is_dir() else PACKAGE_DIR.parent
CONFIG_DIR = _ROOT / "cfgs"
ACCELERATE_CONFIG_DIR = _ROOT / "accelerate_configs"
