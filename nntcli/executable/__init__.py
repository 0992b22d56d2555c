"""What the compiler makes and the runtime loads. It depends on neither of them."""
