"""What the chips offer: targets, matrix instructions and their register layouts."""
