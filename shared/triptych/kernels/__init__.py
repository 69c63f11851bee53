"""The arithmetic of every model, behind one interface (`interface.Kernels`) with several back ends."""
