"""Run by check-install: attention from each framework named, in an environment that holds no other."""

import importlib
import importlib.util
import sys
from pathlib import Path

import numpy as np

import attnhub
from attnhub.dispatch import shipped

frameworks = sys.argv[1].split(",")
assert Path(attnhub.__file__).is_relative_to(sys.prefix), attnhub.__file__
assert any(Path(shipped.__file__).parent.glob("measured/*")), "the shipped measurements are missing"

# With equal scores, a causal row is the mean of the values so far.
spec = attnhub.Spec(mask=attnhub.masks.causal())
zeros, ramp = np.zeros((1, 3, 1, 8), np.float32), np.ones((1, 3, 1, 8), np.float32).cumsum(1)
for name, dropin in (("torch", "sdpa"), ("jax", "jax")):
    if name not in frameworks:
        assert importlib.util.find_spec(name) is None, f"{name} was installed too"
        try:
            importlib.import_module(f"attnhub.integrations.{dropin}")
        except ImportError as error:
            assert f"pip install 'attnhub[{name}]'" in str(error), error
        else:
            raise AssertionError(f"{dropin} was imported without {name}")
        continue
    importlib.import_module(f"attnhub.integrations.{dropin}")
    framework = importlib.import_module(name)
    if name == "torch":
        q, v = framework.tensor(zeros), framework.tensor(ramp, requires_grad=True)
        out = attnhub.attention(spec, q, q, v)
        out, (dv,) = out.detach(), framework.autograd.grad(out.sum(), v)
    else:
        q, v = framework.numpy.asarray(zeros), framework.numpy.asarray(ramp)
        out, pull = framework.vjp(lambda v, q=q: attnhub.attention(spec, q, q, v), v)
        (dv,) = pull(q + 1)
    np.testing.assert_allclose(out[0, :, 0, 0], [1, 1.5, 2], rtol=1e-5)
    np.testing.assert_allclose(dv[0, :, 0, 0], [11 / 6, 5 / 6, 1 / 3], rtol=1e-5)
    print(f"{name} {framework.__version__}: attention and its gradient are right")
