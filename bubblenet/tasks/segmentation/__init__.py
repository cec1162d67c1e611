"""The task `segment`: segment brain tumours in MRI volumes with a 3D U-Net."""
