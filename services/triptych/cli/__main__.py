from triptych.cli.main import main

main()
