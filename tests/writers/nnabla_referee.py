"""Run by the interpreter that has nnabla: `train FOLDER`, `resume INDEX` or `load FILE`. It prints JSON last."""

import json
import sys
from pathlib import Path

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import nnabla.solvers as S
import numpy as np


def build():
    x = nn.Variable((8, 3))
    hidden = PF.batch_normalization(PF.affine(x, 4, name="fc1"), name="bn1")
    loss = F.mean(PF.affine(F.relu(hidden), 1, name="out") ** 2)
    solver = S.Adam(0.01)
    solver.set_parameters(nn.get_parameters())
    return x, loss, solver


def steps(x, loss, solver, seeds):
    losses = []
    for seed in seeds:
        x.d = np.random.RandomState(seed).randn(8, 3)
        loss.forward(), solver.zero_grad(), loss.backward(), solver.update()
        losses.append(float(loss.d))
    return losses


def parameters():
    found = nn.get_parameters(grad_only=False)
    return [[name, v.need_grad, str(np.dtype(v.data.dtype)), v.d.tolist()] for name, v in found.items()]


def main(action, path):
    if action == "load":
        nn.load_parameters(str(path))
        return parameters()
    x, loss, solver = build()
    if action == "train":
        steps(x, loss, solver, range(3))
        nn.save_parameters(str(path / "params_3.h5"))
        solver.save_states(str(path / "states_3.h5"))
        entry = {"states_path": "states_3.h5", "params_names": list(solver.get_parameters()), "num_update": 3}
        (path / "checkpoint_3.json").write_text(
            json.dumps({"": entry, "params_path": "params_3.h5", "current_iter": 3})
        )
    else:
        index = json.loads(path.read_text())
        nn.load_parameters(str(path.parent / index["params_path"]))
        solver.load_states(str(path.parent / index[""]["states_path"]))
    return [steps(x, loss, solver, range(3, 7)), parameters()]


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], Path(sys.argv[2]))))
