"""An agent: a model that calls tools until it has an answer."""
