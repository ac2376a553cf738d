"""What the queue and the fleet both need of AWS: clients, and the instance metadata service. Private."""
