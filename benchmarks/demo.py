"""One checked, timed product beside the peer: on the GPU if there is one, else on the CPU."""

import numpy as np
import torch

import jointmatrix as jm


def main():
    try:
        jm.to_device(np.zeros(1), "cuda")
    except jm.DeviceError as error:
        reason = str(error)
    else:
        reason = None if torch.cuda.is_available() else "the peer, PyTorch, was built without CUDA"
    if reason is None:
        import gpu

        print(f"Running on {torch.cuda.get_device_name()}.")
        gpu.product((4096,) * 3, torch.float16)
    else:
        import cpu

        print(f"Running on the CPU: {reason}.")
        cpu.product((2048,) * 3, np.float32)
    print("The result was checked against float64.")


if __name__ == "__main__":
    main()
