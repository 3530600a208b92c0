"""The layers that users build with, and the arithmetic of our quantizers."""
