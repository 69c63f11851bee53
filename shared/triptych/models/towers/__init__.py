"""The interface of a tower (an image or audio encoder with its projector), and the towers' shared parts."""
