import os

import torch

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
# Tiny tensors are slower on several threads.
torch.set_num_threads(1)
