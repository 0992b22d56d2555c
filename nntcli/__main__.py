from nntcli.cli.main import main

main()
