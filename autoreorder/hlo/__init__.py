"""The HLO module, and its text and proto forms. Private."""
