"""What differs between Linux, macOS and Windows. Each has a file that defines these names.

`linux.py` and `posix.py` say what each name means.
"""

import sys

if sys.platform == "win32":
    from snuggrad.core.system import windows as _family
    from snuggrad.core.system import windows as _system
elif sys.platform == "darwin":
    from snuggrad.core.system import macos as _system
    from snuggrad.core.system import posix as _family
else:
    from snuggrad.core.system import linux as _system
    from snuggrad.core.system import posix as _family

# Cores and caches
allowed_cores = _system.allowed_cores
usable_cores = _system.usable_cores
cache_bytes = _system.cache_bytes
current_core = _system.current_core

# Memory
physical_memory = _family.physical_memory
usable_memory = _system.usable_memory
available_bytes = _system.available_bytes
map_pages = _family.map_pages
release_library_pages = _system.release_library_pages
page_out = _system.page_out

# Files
nameless_file = _family.nameless_file
move_at = _family.move_at
claim_space = _system.claim_space

# Processes
start_process = _family.start_process
inherited_connection = _family.inherited_connection
KILL_SIGNAL = _family.KILL_SIGNAL
prepare_streams = _family.prepare_streams

# Machine code
HAS_JITLINK = _family.HAS_JITLINK
c_symbols = _family.c_symbols
opencl_function = _family.opencl_function
