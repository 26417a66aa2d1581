"""Functions from graph to graph. `optimus_fx.compiler` lists them in running order."""
