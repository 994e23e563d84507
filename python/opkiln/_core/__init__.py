"""What every op is built from: checks, launches and registration with torch."""
