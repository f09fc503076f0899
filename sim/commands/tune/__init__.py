"""The smallest setup that meets a target."""
