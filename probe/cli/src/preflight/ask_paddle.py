"""Asks the installed Paddle which ops and kernels it has. Its arguments are a question file and an answer file."""

import json
import os
import sys
from typing import Any


def ask(question: dict[str, Any], scratch: str) -> dict[str, Any]:
    import paddle

    core = paddle.base.core
    for library in question["libraries"]:
        paddle.utils.cpp_extension.extension_utils.load_op_meta_info_and_register_op(library)
    registered = []
    for name in question["ops"]:
        # An op that Paddle does not know loads with an empty name, so each is loaded alone and asked for its name.
        block = {"#": "block_0", "args": [], "ops": [{"#": name, "A": [], "I": [], "O": [], "OA": []}]}
        with open(scratch, "w") as file:
            json.dump(
                {"base_code": question["header"], "program": {"regions": [{"#": "region_0", "blocks": [block]}]}}, file
            )
        PROGRAMS.append(paddle.static.Program())
        try:
            core.deserialize_pir_program(scratch, PROGRAMS[-1])
        except ValueError as error:
            if "dialect" not in str(error):
                raise
        else:
            registered += [name] if PROGRAMS[-1].global_block().ops[0].name() else []
    return {
        "version": paddle.__version__,
        "device": paddle.device.get_device(),
        "registered": registered,
        "kernels": core._get_registered_phi_kernels("all"),
    }


PROGRAMS: list[Any] = []
"""Kept alive, since Paddle can abort when it frees a program that holds an unknown op."""

if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as source:
        answer = ask(json.load(source), sys.argv[2] + ".program")
    with open(sys.argv[2], "w", encoding="utf-8") as target:
        json.dump(answer, target)
    os._exit(0)
