"""Model to graphs: a host pass records each microbatch, and each kind of layer is traced once."""
