"""Makes the golden inputs and answers that a bundle carries for the device's replay."""
