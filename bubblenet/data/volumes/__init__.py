"""BraTS-style cases: four MRI volumes and a tumour mask."""
