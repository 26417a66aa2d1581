from optimus_fx.torch_private import TorchDispatchMode


class BeforeProducts(TorchDispatchMode):
    """Calls `action` before each matrix product of the thread that enters it."""

    def __init__(self, action):
        super().__init__()
        self._action = action

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "mm" in op.name():
            self._action()
        return op(*args, **(kwargs or {}))
