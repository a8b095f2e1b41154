import os

from support import BUILD

os.environ["HALOTILE_LIBRARY"] = str(BUILD / "lib" / "libhalotile.so")
