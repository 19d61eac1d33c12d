"""What every plan must do for its gradients to be right."""
