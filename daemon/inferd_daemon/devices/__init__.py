"""What the machine has to run models on."""
