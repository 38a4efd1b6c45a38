"""What any job needs: errors, a context, back ends, checkpoints and mapped files."""
