"""What every part of the front end builds on: tensors' handles, sizes and the thread's context."""
