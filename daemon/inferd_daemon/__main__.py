from inferd_daemon.main import main

main()
