"""The platform `tenon_own`: the template's device, with no library and the compiler that OWN_COMPILER names.

It is installed by putting this folder and the one above on PYTHONPATH.
"""

import os

from jax_tenon_template import TemplateBackend


class OwnBackend(TemplateBackend):
    name = "own"

    def cache_key(self):
        return os.environ["OWN_COMPILER"]

    def code_generator(self, target):
        from own_compilers import target_of

        from jax_tenon.codegen import PortableCodeGenerator

        return PortableCodeGenerator(target_of(os.environ["OWN_COMPILER"]))
