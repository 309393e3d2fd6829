"""kvq's attention inside any engine: a layer's path, the step's batch, and their memory."""
